"""A robot policy behind openpi's websocket protocol."""
