#!/usr/bin/env python3
"""Convert the ADE20K download to COCO panoptic format. The same as `adapt prepare`."""

import sys

from adapt.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
