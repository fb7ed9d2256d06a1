"""Networks from an image to four feature maps."""
