"""What every job needs: configs, errors, files, progress, ranks, run folders and users' code."""
