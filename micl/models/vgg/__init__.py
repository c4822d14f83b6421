"""The networks of the published system, all on VGG16."""
