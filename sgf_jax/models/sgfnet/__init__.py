"""SGFNet, with a file for each module that the paper names."""
