"""File discovery, text tables, images, video and RGB-infrared alignment, shared by training and prediction."""
