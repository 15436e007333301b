BsizeJ
[ê¾