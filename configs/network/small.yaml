channels: 32
blocks: 3
