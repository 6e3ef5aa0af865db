//! A map keyed by the numbers of collective contexts. They are few and seldom change, but each frame looks one up.

pub struct IdMap<V> {
    /// Sorted by context number.
    entries: Vec<(u64, V)>,
    /// The index of the last entry found, which is likely to be wanted again.
    hint: usize,
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self { entries: Vec::new(), hint: 0 }
    }
}

impl<V> IdMap<V> {
    #[inline(never)]
    fn search(&self, id: u64) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&id, |entry| entry.0)
    }

    #[inline(always)]
    fn is_hinted(&self, id: u64) -> bool {
        self.entries.get(self.hint).is_some_and(|entry| entry.0 == id)
    }

    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<&V> {
        let at = if self.is_hinted(id) { self.hint } else { self.search(id).ok()? };
        Some(&self.entries[at].1)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        if self.is_hinted(id) { Some(&mut self.entries[self.hint].1) } else { self.seek(id) }
    }

    #[cold]
    fn seek(&mut self, id: u64) -> Option<&mut V> {
        self.hint = self.search(id).ok()?;
        Some(&mut self.entries[self.hint].1)
    }

    pub fn contains(&self, id: u64) -> bool {
        self.get(id).is_some()
    }

    pub fn insert(&mut self, id: u64, value: V) {
        let at = self.search(id).expect_err("no two collective contexts have one number");
        self.entries.insert(at, (id, value));
    }

    pub fn remove(&mut self, id: u64) -> Option<V> {
        self.search(id).ok().map(|at| self.entries.remove(at).1)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.iter().map(|entry| &entry.1)
    }

    pub fn ids(&self) -> Vec<u64> {
        self.entries.iter().map(|entry| entry.0).collect()
    }
}
