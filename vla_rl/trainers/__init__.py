"""The one training loop, its objectives, its optimizer and its files."""
