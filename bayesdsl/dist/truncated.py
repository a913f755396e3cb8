from typing import Any

Censored: Any = None
Truncated: Any = None
