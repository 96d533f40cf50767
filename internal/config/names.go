package config

// Names lists a file's sinks and targets, each as "pipeline/name". It does its best
// with a file that is not valid, or whose variables are not set.
func Names(data []byte) (routes, targets []string) {
	d := &decoder{}
	root, _ := d.parse(data)
	pipelines := d.named(root, "pipelines", "")
	for _, pipeline := range pipelines {
		list := func(key string) (names []string) {
			for _, entry := range d.named(pipeline, key, "") {
				if name := pipeline.key + "/" + entry.key; IsRouteName(name) {
					names = append(names, name)
				}
			}
			return names
		}
		routes, targets = append(routes, list("sinks")...), append(targets, list("targets")...)
	}
	return routes, targets
}
