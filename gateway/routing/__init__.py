"""Where a request may go, where it does go, and what happens when that fails."""
