"""What the pyflannel commands do. Each returns values, and cli prints them."""
