"""One budget for a data set: what each release run on the same people has spent."""
