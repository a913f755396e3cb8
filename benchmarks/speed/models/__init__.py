"""The models. One name is one posterior, in whichever language it is written."""
