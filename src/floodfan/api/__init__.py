"""The public functions, and the results that they return. `floodfan/__init__.pyi` lists them."""
