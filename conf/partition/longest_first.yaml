name: longest_first
