"""The store on disk: its file formats, its index, and safe writing."""
