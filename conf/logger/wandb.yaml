# Online when logged in, otherwise offline.
mode: auto
