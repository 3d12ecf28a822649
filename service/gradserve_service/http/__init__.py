"""The HTTP layer: connections, API keys, transfers of bodies, and error replies."""
