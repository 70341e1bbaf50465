from nextok.cli.main import main

raise SystemExit(main())
