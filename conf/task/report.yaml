# @package _global_
# tables, figures and a page for the runs under a name
task:
  name: report
