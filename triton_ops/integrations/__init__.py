"""Callbacks for trainers. Each module imports its own library, and nothing imports these."""
