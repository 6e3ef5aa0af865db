//! A map from the numbers of circles. There are few and they seldom change, but each frame looks one up.

pub struct IdMap<V>(Vec<(u64, Box<V>)>);

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<V> IdMap<V> {
    #[inline(always)]
    fn find(&self, id: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&id, |entry| entry.0)
    }

    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<&V> {
        self.find(id).ok().map(|at| &*self.0[at].1)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        self.find(id).ok().map(|at| &mut *self.0[at].1)
    }

    pub fn contains(&self, id: u64) -> bool {
        self.find(id).is_ok()
    }

    pub fn insert(&mut self, id: u64, value: V) {
        let at = self.find(id).expect_err("no two circles have one number");
        self.0.insert(at, (id, Box::new(value)));
    }

    pub fn remove(&mut self, id: u64) -> Option<V> {
        self.find(id).ok().map(|at| *self.0.remove(at).1)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.0.iter().map(|entry| &*entry.1)
    }

    pub fn ids(&self) -> Vec<u64> {
        self.0.iter().map(|entry| entry.0).collect()
    }
}
