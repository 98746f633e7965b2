"""What the families share: addressing, splitting work among programs, loads and stores."""
