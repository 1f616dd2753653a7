"""What the plugin does for the project's own tests: markers, fixtures and explanations."""
