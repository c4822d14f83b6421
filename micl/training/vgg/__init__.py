"""The three roles as published: MSC, SEC and Fast R-CNN on VGG16."""
