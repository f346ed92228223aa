"""Files on a disk, in a bucket or on a web server, behind one interface: `location.Location`."""
