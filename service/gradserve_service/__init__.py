"""The HTTP service. Its public face is the `gradserve` command and the routes."""
