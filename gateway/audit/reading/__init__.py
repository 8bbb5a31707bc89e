"""What the commands and the dashboard ask of the log. No read stays open, so a slow consumer holds nothing up."""
