tp: 2
pp: 4
