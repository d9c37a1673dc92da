"""One module or folder for each agent framework. Each needs the extra of the same name."""
