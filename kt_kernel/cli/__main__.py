import sys

from kt_kernel.cli import main

sys.exit(main())
