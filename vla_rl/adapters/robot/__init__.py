"""What the robot policies share: bodies and their statistics, backbones, action heads and codecs."""
