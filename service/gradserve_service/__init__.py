"""The HTTP service. Only the `gradserve` command and the routes are public."""
