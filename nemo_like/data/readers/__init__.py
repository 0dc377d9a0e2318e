"""From a user's files to rows."""
