"""Runs the same app on Ray Serve, which places, scales, routes to and replaces its replicas."""
