from longaxis._cli import main

raise SystemExit(main())
