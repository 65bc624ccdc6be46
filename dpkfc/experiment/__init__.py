"""From a command to its runs: configs, their assembly, run folders, sweeps and reports."""
