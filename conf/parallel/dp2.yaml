dp: 2
