"""What the commands share: options, help and terminal output."""
