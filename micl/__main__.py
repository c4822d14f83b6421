from micl.cli.main import main

raise SystemExit(main())
