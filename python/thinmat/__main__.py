from thinmat._cli import main

raise SystemExit(main())
