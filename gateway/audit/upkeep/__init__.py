"""What happens to the log besides recording: erasure, retention, moving it, and the chores of a serving gateway."""
