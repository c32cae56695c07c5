algorithm: puct
