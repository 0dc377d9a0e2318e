name: packed
