"""Users' files as typed frames: `content`, `layout`, `rows`, `cells`, and `table` over them."""
