"""Op checks with their truths worked out beforehand, and the judging of arrays that were computed anywhere."""
