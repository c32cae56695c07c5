channels: 64
blocks: 6
