import sys

from tf_xopt.cli.main import main

sys.exit(main())
