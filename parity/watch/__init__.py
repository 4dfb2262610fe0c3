"""Running a user's script unmodified, and judging the ops that it launches."""
