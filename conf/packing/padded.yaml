name: padded
