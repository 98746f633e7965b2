"""The checked interpreter, under which the tests run every kernel."""
