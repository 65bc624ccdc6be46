# @package _global_
# attack the run, and bound its epsilon from below; audit= chooses how
task:
  name: audit
