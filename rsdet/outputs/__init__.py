"""Map layers and pictures. The only writer of layers."""
